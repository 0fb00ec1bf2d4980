"""Object stores through their providers' own libraries, which streaming installs. `Store` is the way in."""
