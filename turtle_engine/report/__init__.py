"""report.html: one offline file of bounded size."""
