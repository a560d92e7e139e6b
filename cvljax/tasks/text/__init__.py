"""The tasks on sentences: sentiment, the latent trees and the parser."""
