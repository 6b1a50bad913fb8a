"""on-policy in verl's FSDP engine. verl loads `entry_point`, and users import nothing from here."""
