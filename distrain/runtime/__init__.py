"""The driver's side: start workers, call them, and recover from their failures."""
