"""Block-structured design matrices, their Gram matrices and inverses."""
