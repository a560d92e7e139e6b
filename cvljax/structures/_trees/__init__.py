"""Dependency trees and their algorithms."""
