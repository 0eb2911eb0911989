# Nothing here is visible from Python; see timeloop.pxd.
