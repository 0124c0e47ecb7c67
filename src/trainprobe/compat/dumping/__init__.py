"""What writing a dump takes in every framework. It imports none."""
