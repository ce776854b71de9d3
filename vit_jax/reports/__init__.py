"""HTML reports, plots and scaling fits, generated only from the files of runs and sweeps."""
