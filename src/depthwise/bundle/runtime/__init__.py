"""The sources of what runs inside a bundle. They use nothing else of this package."""
