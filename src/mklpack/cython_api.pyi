# This module is for `cimport`, and has no Python names; see cython_api.pxd.
