"""Operations for vision models."""
