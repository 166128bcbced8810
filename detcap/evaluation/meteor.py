from .java import Meteor as Meteor
