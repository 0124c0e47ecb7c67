"""The parts of a monitor that know no framework."""
