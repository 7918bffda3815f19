"""What every layer uses: arrays, comparisons, files, progress and tables of figures."""
