"""The steps of the method. Each is built from what it uses, and saves its work as it goes."""
