/* The cross_entropy operator. It is a part of engine.h. */
