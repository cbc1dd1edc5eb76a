"""Reports as one HTML page, with its templates, scripts and style."""
