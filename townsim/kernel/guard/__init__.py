"""The narrow start: rules for cells, an audit of what runs, and confinement of the process."""
