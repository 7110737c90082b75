"""Private APIs, differences between versions, and replicas."""
