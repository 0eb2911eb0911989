# Nothing here is visible from Python; see norm.pxd.
