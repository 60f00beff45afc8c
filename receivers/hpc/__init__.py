"""What an HPC node has beyond an ordinary host: fabrics, parallel file systems, energy."""
