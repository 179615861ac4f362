"""Jobs that end in a drawn way, and are run again until they are done."""
