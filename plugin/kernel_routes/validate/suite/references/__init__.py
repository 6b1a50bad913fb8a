"""What each definition means. A module here needs only torch: its text goes into the folder."""
