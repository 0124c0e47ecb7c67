"""Recording a running program."""
