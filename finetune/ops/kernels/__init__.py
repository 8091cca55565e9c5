"""Operations that the stock model does slowly, or with too much memory."""
