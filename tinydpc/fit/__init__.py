"""What `sysid` stands on."""
