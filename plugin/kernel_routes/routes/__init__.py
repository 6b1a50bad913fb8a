"""A folder for each route, which is imported only when it is needed."""
