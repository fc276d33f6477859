"""Speed, memory and accuracy measurements. It is a package because Opacus installs one so named."""
