"""The user's code and its framework: where a setting is made, and the diff that changes it."""
