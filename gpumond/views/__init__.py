"""Results as JSON documents, as text and as pages."""
