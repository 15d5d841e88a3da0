/*
 * definition.h
 *	  Checking a foreign table as a whole when it is created or altered.
 */
#ifndef GCSINK_DEFINITION_H
#define GCSINK_DEFINITION_H

extern void definition_register_hook(void);

#endif
