"""The release. The package's metadata is made from it, but goes stale in a checkout that is installed."""

RELEASE = "0.2.0"
