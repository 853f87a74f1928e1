"""TRL: it runs as it is. Its trainers differ much from release to release, so the report names an untested one."""

TESTED = "1.20"
