"""`explain` and `tune`, which time copies of a model. The report and the search are in mklpack._base."""
