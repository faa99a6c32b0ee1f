"""DropConnect between the public function and the backends: launches, operators and autograd."""
