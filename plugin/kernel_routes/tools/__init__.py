"""What the commands use beside the routes: the audit, recording and tuning."""
