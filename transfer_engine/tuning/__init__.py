"""Visual prompt tuning (Jia et al., arXiv 2203.12119), and the ways of tuning that it is compared with."""
