"""The same work written with each library, ready for `harness.race`."""
