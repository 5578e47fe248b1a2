"""Makes the environments of two listings, and those between them, as overlays.

Start at runtime.py. bases.py finds or makes the Python under each side, supply.py gets one listed
package, sides.py settles what each side has, and mixing.py makes what lies between.
"""
