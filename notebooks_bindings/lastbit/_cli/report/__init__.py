"""`lastbit report`: the studies, gathered in one page and one JSON file."""
