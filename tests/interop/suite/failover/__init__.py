"""What applications on default settings see when a group changes its leader or members."""
