"""What every job needs: data, model calls, layer taps, moments and errors."""
