"""The verdict, figures and HTML report of an audit."""
