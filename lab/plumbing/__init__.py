"""What any program needs: files, JSON, limits, processes, threads and the network."""
