"""The parts of a rank that training changes, and their saving and loading."""
