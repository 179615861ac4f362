"""Workers as child processes of this machine, forked from a server that has imported torch."""
