"""M steps: from sufficient statistics to parameters."""
