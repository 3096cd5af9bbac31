"""Reading, reshaping and encoding audio."""
