"""OpenAI's dialect: a module for each route, and what the routes share."""
