"""The path that every served request takes, whether it came over HTTP or through a Ray handle."""
