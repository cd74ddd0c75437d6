"""Problems posed as operators and spectral sums."""
