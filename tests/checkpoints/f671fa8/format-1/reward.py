def vowels(completion, row):
    return sum(map(completion.count, "aeiouAEIOU")) / 4
