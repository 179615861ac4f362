hidden: []
