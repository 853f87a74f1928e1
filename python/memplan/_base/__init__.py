"""What every other package needs: errors, sizes, files, text and child processes."""
