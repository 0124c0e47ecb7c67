"""The kernel dumps that CANN writes on Ascend devices."""
